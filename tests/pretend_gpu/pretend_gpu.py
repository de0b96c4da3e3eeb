"""Pretend GPUs: a program's CUDA paths run on a CPU build of torch, and its device mistakes raise as on a real card.

    PYTHONPATH=THIS_FOLDER PRETEND_GPUS=2 python anything.py

Child processes inherit it, and CUDA_VISIBLE_DEVICES is heeded. Three more variables:

    PRETEND_GPU_SYNCS=FILE       At exit, each process appends a JSON line for each place where the host waited for a
                                 GPU. The place is the innermost frame outside torch. `stalls` counts only the waits
                                 that had GPU work to wait for, so that many reads in a row are one stall.
    PRETEND_GPU_CAPABILITY=7.5   An older card, without native bf16. The default is 8.0.
    PRETEND_GPU_BROKEN=0,2       Cards that are listed, but on which nothing runs.

Every tensor stays on the CPU. Its storage carries a mark, which a TorchFunctionMode reads and passes on.

It raises for: tensors on two devices in one call; NumPy on a device; a generator of the wrong device; a GPU that is not
there; CUDA in a child forked after CUDA began; a CPU tensor, or two ranks on one GPU, under NCCL.
It imitates: CUDA's autocast; a generator for each GPU; pickles that keep their device; NCCL, by gloo.
It counts as waits: reading a value, a shape that depends on values, and any blocking copy, of a list of indices too.

What it cannot show:
- Speed, or anything about kernels: their rounding, their determinism, or whether one exists for a dtype.
- Memory. Nothing is measured, nothing runs out, and `mem_get_info` is a constant.
- Races. Streams do nothing, and a non-blocking copy is complete at once.
- Real NCCL, with its hangs, time-outs and transports. `torch.compile`, which is switched off. FSDP and DTensor.
- Mistakes inside a backward pass, TorchScript or a C++ extension, where devices are not checked.
- That it is right. Its rules follow torch's documented behaviour, and have not been compared with a real card.
"""

import atexit
import collections
import contextlib
import functools
import importlib
import json
import os
import sys
import threading
import types

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device
from torch.utils import checkpoint

MEMORY = 16 << 30
CPU = torch.device("cpu")


def names(text):
    return frozenset(text.split())


# Calls that hand a value to the host, or whose result has a shape that depends on values.
WAITS = names("""
    item tolist __bool__ __int__ __float__ __complex__ __index__ __format__ __repr__ __contains__ equal allclose
    is_nonzero nonzero argwhere masked_select unique unique_consecutive bincount
""")
# Calls that take tensors from any device, and answer on that of the first.
MIXERS = names("""
    copy_ view_as expand_as reshape_as resize_as_ is_set_to is_same_size _has_compatible_shallow_copy_type
    tensor_split ctc_loss result_type
""")
# Where a CPU tensor without dimensions does not pass for a number.
NO_SCALARS = names("cat concat concatenate stack hstack vstack dstack column_stack")
FROM_DATA = names("tensor as_tensor asarray new_tensor")
PACKED = names("_pack_padded_sequence _pad_packed_sequence lstm gru rnn_tanh rnn_relu")
RANDOM = names("""
    rand randn randint randperm rand_like randn_like randint_like normal normal_ uniform_ random_ bernoulli bernoulli_
    multinomial poisson exponential_ cauchy_ geometric_ log_normal_ kaiming_uniform_ gumbel_softmax rrelu dropout
    dropout_ dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout scaled_dot_product_attention
    multi_head_attention_forward lstm gru rnn_tanh rnn_relu _standard_gamma _sample_dirichlet
""")
# CUDA's autocast runs these in fp32, and the CPU's does not.
WIDENED = names("""
    softmax log_softmax softmin layer_norm group_norm normalize norm sum cumsum cumprod logsumexp exp expm1 log log2
    log10 log1p pow __pow__ __rpow__ __rdiv__ reciprocal rsqrt softplus acos asin sinh cosh tan erfinv
    cosine_similarity
""")


class ThisThread(threading.local):
    device = 0
    in_backward = False


thread = ThisThread()
process = types.SimpleNamespace(touched_driver=False, bad_fork=False, busy=False)


# Devices and marks. A "place" is the index of a GPU, or None for the host.


def visible():
    every = [str(index) for index in range(int(os.environ["PRETEND_GPUS"]))]
    return [card for card in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(every)).split(",") if card in every]


def is_available():
    process.touched_driver |= os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1"  # which spoils a later fork too
    return bool(visible())


def initialise():
    if process.bad_fork:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    torch.cuda._initialized = process.touched_driver = True


def after_fork():
    process.bad_fork, torch.cuda._initialized = process.touched_driver, False
    waits.clear()


def is_gpu(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


def gpu_index(device=None):
    initialise()
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    index = thread.device if index is None else index
    if not 0 <= index < len(visible()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return index


def marks(tensor):
    """The attributes of the storage, which views share. A sparse tensor has none, and keeps its own."""
    with torch._C.DisableTorchFunction():
        try:
            return vars(tensor.untyped_storage())
        except (RuntimeError, NotImplementedError):
            return vars(tensor)


def place_of(tensor):
    return marks(tensor).get("pretend_gpu")


def mark(tensor, place):
    if place is not None:
        initialise()
        if visible()[place] in os.environ.get("PRETEND_GPU_BROKEN", "").split(","):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        marks(tensor)["pretend_gpu"] = place
    return tensor


def label(place):
    return "cpu" if place is None else f"cuda:{place}"


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def refuse_mix(one, other):
    if not thread.in_backward:  # the gradients that autograd makes carry no mark
        found = f"{label(one)} and {label(other)}"
        raise RuntimeError(f"Expected all tensors to be on the same device, but found at least two devices, {found}!")


def common_place(tensors, scalars_pass=True):
    places = [place_of(value) for value in tensors]
    place = next((found for found in places if found is not None), None)
    for tensor, other in zip(tensors, places, strict=True):
        if other != place and not (other is None and scalars_pass and tensor.ndim == 0):
            refuse_mix(place, other)
    return place


# Waits

waits = collections.defaultdict(collections.Counter)
NOT_THE_PROGRAM = (os.path.dirname(torch.__file__) + os.sep, __file__, contextlib.__file__)


def count_wait(what):
    initialise()
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(NOT_THE_PROGRAM):
        frame = frame.f_back
    where = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
    waits[what.strip("_"), *where].update(count=1, stalls=int(process.busy))
    process.busy = False


def write_waits():
    if waits and (path := os.environ.get("PRETEND_GPU_SYNCS")):
        who = {"pid": os.getpid(), "rank": int(os.environ.get("RANK", 0))}
        rows = (
            who | dict(zip(("what", "file", "line", "function"), key, strict=True), **counts)
            for key, counts in waits.items()
        )
        with open(path, "ab", buffering=0) as file:  # one write, so that processes do not interleave
            file.write("".join(json.dumps(row) + "\n" for row in rows).encode())
    waits.clear()


# Randomness

HostGenerator = torch.Generator
SALT = 0x5EED  # so that one seed gives other draws on a GPU than on the CPU


class AnyGenerator(type(HostGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, HostGenerator)


class Generator(HostGenerator, metaclass=AnyGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls) if is_gpu(device) else HostGenerator(device)

    def __init__(self, device):
        self.asked = torch.device(device)

    @property
    def device(self):
        return self.asked

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ SALT)

    def initial_seed(self):
        return super().initial_seed() ^ SALT


@functools.cache
def generator_of(index):
    return Generator(f"cuda:{index}").manual_seed(0)


def seed_gpus(seed, indices):
    for index in indices:
        generator_of(index).manual_seed(int(seed))


@contextlib.contextmanager
def drawing_on(place):
    host, own = torch.default_generator, generator_of(place)
    before = host.get_state()
    host.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(host.get_state())
        host.set_state(before)


# Running a call


def run(func, name, args, kwargs, place):
    """Run on the CPU what would run at `place`, and mark the results."""
    generator = kwargs.get("generator")
    if generator is not None and generator.device.type != (wanted := "cpu" if place is None else "cuda"):
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{generator.device.type}'")
    if place is None:
        return func(*args, **kwargs)
    with drawing_on(place) if name in RANDOM and generator is None else contextlib.nullcontext():
        result = autocast(func, name, args, kwargs)
    results = list(tensors_in([result]))
    process.busy |= bool(results)
    if unmarked := [value for value in results if place_of(value) is None]:
        given = {id(marks(value)) for value in tensors_in([args, *kwargs.values()])}
        for value in unmarked:
            if id(marks(value)) not in given:  # a view of a CPU argument stays where it is
                mark(value, place)
    return result


def autocast(func, name, args, kwargs):
    """The CPU's autocast stands in for CUDA's, for this call only, so that CPU tensors are left alone."""
    enabled, before = (
        torch.is_autocast_enabled("cuda"),
        (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
    )
    if enabled and name == "binary_cross_entropy":
        raise RuntimeError("torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.")
    if enabled and name in WIDENED and kwargs.get("dtype") is None and kwargs.get("out") is None:
        args = [
            value.float() if getattr(value, "dtype", None) in (torch.bfloat16, torch.float16) else value
            for value in args
        ]
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        return func(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", before[0])
        torch.set_autocast_dtype("cpu", before[1])


def count_copy(source, target, non_blocking=False):
    if (source is None) != (target is None) and not non_blocking:
        count_wait("copy to host" if target is None else "copy to device")


def move(tensor, device=None, dtype=None, non_blocking=False, copy=False, memory_format=None):
    if device is not None and not is_gpu(device) and torch.device(device).type != "cpu":
        return tensor.to(device, dtype)
    source = place_of(tensor)
    target = source if device is None else gpu_index(device) if is_gpu(device) else None
    count_copy(source, target, non_blocking)
    return mark(tensor.to(CPU, dtype, copy=copy or source != target, memory_format=memory_format), target)


def to(tensor, *args, **kwargs):
    first = kwargs.pop("tensor", args[0] if args else None)
    if isinstance(first, Tensor):
        args = ("meta" if first.is_meta else label(place_of(first)), first.dtype, *args[1:])
    return move(tensor, *((None, *args) if isinstance(first, torch.dtype) else args), **kwargs)


def create(func, name, args, kwargs):
    """A call that says where its result goes, or that copies data from Python."""
    device, source = kwargs.get("device"), next((place_of(value) for value in args if isinstance(value, Tensor)), None)
    if device is not None and not is_gpu(device) and torch.device(device).type != "cpu":
        return func(*args, **kwargs)
    target = source if device is None else gpu_index(device) if is_gpu(device) else None
    kwargs = kwargs if device is None else kwargs | {"device": CPU}
    if name not in FROM_DATA:
        return run(func, name, args, kwargs, target)
    data, result = args[-1] if args else kwargs.get("data"), func(*args, **kwargs)
    source = place_of(data) if isinstance(data, Tensor) else None
    for value in tensors_in(data) if isinstance(data, list | tuple) else ():
        if place_of(value) is not None:
            count_wait("item")
    count_copy(source, target)
    may_share = name in ("as_tensor", "asarray") and source != target
    return mark(result.clone() if may_share else result, target)


def index(func, name, args, kwargs):
    """Indices may be on the host, at the price of a copy. A value that is assigned by slices may be anywhere."""
    tensor, keys, place = args[0], args[1] if isinstance(args[1], tuple) else (args[1],), place_of(args[0])
    arrays = [key for key in keys if isinstance(key, list) or getattr(key, "ndim", 0)]
    for key in keys:
        at = place_of(key) if isinstance(key, Tensor) else None
        if at is not None and key.ndim and at != place and not thread.in_backward:
            raise RuntimeError(
                f"indices should be either on cpu or on the same device as the indexed tensor ({label(place)})"
            )
        fills = name == "__setitem__" and len(arrays) == 1 and not isinstance(args[2], Tensor)
        if at is not None and (key.ndim == 0 or (key.dtype == torch.bool and not fills)):
            count_wait("index by mask" if key.ndim else "item")
        elif at is None and place is not None and any(key is value for value in arrays):
            count_wait("index from host")
    if name == "__setitem__":
        value = args[2]
        if arrays:
            common_place([tensor, *tensors_in([value])])
        elif getattr(value, "ndim", 0) or tensor[args[1]].ndim == 0:  # otherwise it is a fill
            count_copy(place_of(value) if isinstance(value, Tensor) else None, place)
    return run(func, name, args, kwargs, place)


def packed(func, name, args, kwargs):
    """The second argument may be lengths or batch sizes, which live on the host."""
    has_lengths = isinstance(args[1], Tensor) and not args[1].is_floating_point()
    if has_lengths and place_of(args[1]) is not None:
        raise RuntimeError(
            f"'lengths' argument should be a 1D CPU int64 tensor, but got 1D {label(place_of(args[1]))} tensor"
        )
    result = run(func, name, args, kwargs, common_place(list(tensors_in([args[0], args[1 + has_lengths :]]))))
    if "pack" in name:
        marks(result[1]).clear()
    return result


def attribute(func, name, args):
    tensor, field = args[0], getattr(func.__self__, "__name__", "")
    place = place_of(tensor)
    if (
        name == "__set__"
        and field == "grad"
        and args[1] is not None
        and place_of(args[1]) != place
        and not thread.in_backward
    ):
        raise RuntimeError(f"attempting to assign a gradient on {label(place_of(args[1]))} to one on {label(place)}")
    if place is not None and field in ("device", "is_cuda", "is_cpu"):
        return torch.device("cuda", place) if field == "device" else field == "is_cuda"
    value = func(*args)
    return mark(value, place) if isinstance(value, Tensor) else value


def numpy(tensor, force=False):
    if not force:
        advice = "Use Tensor.cpu() to copy the tensor to host memory first."
        raise TypeError(f"can't convert {label(place_of(tensor))} device type tensor to numpy. {advice}")
    return move(tensor.detach(), CPU).numpy()


def pin(tensor, device=None):
    if place_of(tensor) is not None:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    initialise()
    pinned = tensor if "pretend_pinned" in marks(tensor) else tensor.clone()
    marks(pinned)["pretend_pinned"] = True
    return pinned


METHODS = {
    "to": to,
    "cpu": lambda tensor, **options: move(tensor, CPU, **options),
    "cuda": lambda tensor, device=None, *rest, **options: move(tensor, gpu_index(device), None, *rest, **options),
    "type_as": to,
    "pin_memory": pin,
    "is_pinned": lambda tensor, device=None: "pretend_pinned" in marks(tensor),
}
DEVICE_METHODS = {
    "numpy": numpy,
    "__array__": lambda tensor, *_, **__: numpy(tensor),
    "get_device": place_of,
}


class PretendMode(TorchFunctionMode):
    def __torch_function__(self, func, classes, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            return attribute(func, name, args)
        if func is torch.device or name == "_parse_to":
            return func(*((label(args[0]), *args[1:]) if args and isinstance(args[0], int) else args), **kwargs)
        if args and isinstance(args[0], Tensor):
            if name in METHODS:
                return METHODS[name](*args, **kwargs)
            if name in DEVICE_METHODS and place_of(args[0]) is not None:
                return DEVICE_METHODS[name](*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            return index(func, name, args, kwargs)
        if name in PACKED:
            return packed(func, name, args, kwargs)
        if kwargs.get("pin_memory"):
            return pin(func(*args, **kwargs | {"pin_memory": False}))
        if (
            default_device.CURRENT_DEVICE
            and kwargs.get("device") is None
            and func in default_device._device_constructors()
        ):
            kwargs = kwargs | {"device": default_device.CURRENT_DEVICE}
        if kwargs.get("device") is not None or name in FROM_DATA:
            return create(func, name, args, kwargs)

        tensors = list(tensors_in([args, *kwargs.values()]))
        if getattr(func, "__module__", None) == c10d.__name__:
            check_collective(name, tensors, kwargs.get("group"))
            return func(*args, **kwargs)
        if name in ("backward", "grad"):
            return differentiate(func, name, args, kwargs)
        place = place_of(tensors[0]) if name in MIXERS and tensors else common_place(tensors, name not in NO_SCALARS)
        if place is not None:
            in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            written = tensors[0] if in_place else kwargs.get("out")
            if isinstance(written, Tensor) and place_of(written) is None:
                refuse_mix(place, None)
            if name in WAITS or shape_depends_on_values(name, args, kwargs):
                count_wait(name)
        if name == "copy_" and isinstance(args[1], Tensor):
            count_copy(place_of(args[1]), place, kwargs.get("non_blocking", args[2:] == (True,)))
        return run(func, name, args, kwargs, place)


def shape_depends_on_values(name, args, kwargs):
    if name == "repeat_interleave":
        return "output_size" not in kwargs and isinstance(kwargs.get("repeats", args[:2][-1]), Tensor)
    if name == "one_hot":
        return kwargs.get("num_classes", args[1] if args[1:] else -1) == -1
    return name == "where" and len(args) + len(kwargs) == 1


def differentiate(func, name, args, kwargs):
    result = func(*args, **kwargs)
    for gradient, of in zip(result, args[1], strict=True) if name == "grad" else ():
        if gradient is not None and isinstance(of, Tensor):
            mark(gradient, place_of(of))
    return result


# NCCL

backends = {}  # what was asked for, by the name of the group
checked_groups = set()


def backend_of(group):
    return backends.get((group or dist.group.WORLD).group_name, "gloo")


def check_collective(name, tensors, group):
    if not dist.is_initialized() or group == dist.GroupMember.NON_GROUP_MEMBER:
        return
    place, backend = common_place(tensors, scalars_pass=False), backend_of(group)
    if place is None and "gloo" not in backend and not thread.in_backward:
        raise RuntimeError("No backend type associated with device type cpu")
    key = (group or dist.group.WORLD).group_name
    if place is not None and "nccl" in backend and key not in checked_groups and not name.endswith(("send", "recv")):
        checked_groups.add(key)
        own = torch.tensor([int(os.environ.get("GROUP_RANK", 0)), int(visible()[place])])  # the machine and its GPU
        everyones = [own.clone() for _ in range(dist.get_world_size(group))]
        dist.all_gather(everyones, own, group)
        if len(torch.stack(everyones).unique(dim=0)) < len(everyones):
            raise dist.DistBackendError(
                "NCCL error: invalid usage. Duplicate GPU detected: two ranks are on one CUDA device"
            )


def init_process_group(real, backend=None, *args, device_id=None, **kwargs):
    real("gloo", *args, **kwargs | {"pg_options": None})
    checked_groups.clear()
    backends[dist.group.WORLD.group_name] = str(backend or ("cpu:gloo,cuda:nccl" if device_id is None else "nccl"))


def new_group(real, ranks=None, timeout=None, backend=None, pg_options=None, *args, device_id=None, **kwargs):
    group = real(ranks, timeout, "gloo", None, *args, **kwargs)
    if isinstance(group, dist.ProcessGroup):
        backends[group.group_name] = str(backend or backend_of(None))
    return group


# torch.cuda and torch.accelerator


class Stream(contextlib.nullcontext):
    """Work is done by the time its call returns, so there is nothing to put in order."""

    def __init__(self, device=None, *args, **kwargs):
        super().__init__(self)
        self.device = torch.device("cuda", gpu_index(device))

    def wait_stream(self, stream): ...

    def query(self):
        return True

    def is_capturing(self):
        return False

    def synchronize(self):
        count_wait("synchronize")


class OnDevice:
    def __init__(self, device):
        self.device = device

    def __enter__(self):
        self.before = thread.device
        set_device(self.device)

    def __exit__(self, *error):
        thread.device = self.before


def set_device(device):
    if device != -1:
        thread.device = gpu_index(device)


def properties(device=None):
    major, minor = map(int, os.environ.get("PRETEND_GPU_CAPABILITY", "8.0").split("."))
    sizes = {
        "total_memory": MEMORY,
        "multi_processor_count": 64,
        "max_threads_per_multi_processor": 2048,
        "warp_size": 32,
    }
    return types.SimpleNamespace(
        name="Pretend GPU", major=major, minor=minor, uuid=f"pretend-{gpu_index(device)}", **sizes
    )


def is_bf16_supported(including_emulation=True):
    return properties().major >= 8 or including_emulation


def memory_info(device=None):
    return (properties(device).total_memory,) * 2


def constant(value):
    return lambda *args, **kwargs: value


BOTH = {
    "is_available": is_available,
    "device_count": lambda: len(visible()),
    "synchronize": lambda device=None: count_wait("synchronize"),
    "current_stream": Stream,
    **dict.fromkeys(names("set_stream empty_cache reset_peak_memory_stats"), constant(None)),
    **dict.fromkeys(names("memory_allocated max_memory_allocated memory_reserved max_memory_reserved"), constant(0)),
    "memory_stats": lambda device=None: collections.defaultdict(int),
}
CUDA = BOTH | {
    "init": initialise,
    "_lazy_init": initialise,
    "_is_in_bad_fork": lambda: process.bad_fork,
    "current_device": lambda: gpu_index(),
    "set_device": set_device,
    "device": OnDevice,
    "get_device_properties": properties,
    "get_device_name": lambda device=None: properties(device).name,
    "get_device_capability": lambda device=None: (properties(device).major, properties(device).minor),
    "is_bf16_supported": is_bf16_supported,
    "mem_get_info": memory_info,
    "manual_seed": lambda seed: seed_gpus(seed, [thread.device]),
    "manual_seed_all": lambda seed: seed_gpus(seed, range(len(visible()))),
    "initial_seed": lambda: generator_of(gpu_index()).initial_seed(),
    "get_rng_state": lambda device=None: generator_of(gpu_index(device)).get_state(),
    "set_rng_state": lambda state, device=None: generator_of(gpu_index(device)).set_state(state),
    "Stream": Stream,
    "default_stream": Stream,
    "stream": contextlib.nullcontext,
    "is_current_stream_capturing": constant(False),
}
ACCELERATOR = BOTH | {
    "current_accelerator": lambda check_available=False: (
        None if check_available and not is_available() else torch.device("cuda")
    ),
    "current_device_index": CUDA["current_device"],
    "set_device_index": set_device,
    "device_index": OnDevice,
    "get_memory_info": memory_info,
}


# Putting it in place


def run_backward(real, *args, **kwargs):
    """Hooks, custom functions and recomputed activations see the marks too."""
    before, thread.in_backward = thread.in_backward, True
    try:
        with PretendMode():
            return real(*args, **kwargs)
    finally:
        thread.in_backward = before


def run_thread(real, self):
    with PretendMode():  # a mode belongs to one thread
        real(self)


def group_by_device(real, lists, *args):
    """Optimizers and gradient clipping take their device from these keys."""
    groups = real(lists, *args).items()
    return {(next(tensors_in(grouped[0])).device, dtype): grouped for (_, dtype), grouped in groups}


def tag_storage(storage):
    return label(storage.pretend_gpu) if hasattr(storage, "pretend_gpu") else None


def restore_storage(storage, location):
    if location.startswith("cuda"):
        storage.pretend_gpu = gpu_index(location)
        return storage
    return None


def exit_at_once(real, status):
    try:
        write_waits()
    finally:
        real(status)


def wrap(owner, name, wrapper):
    real = getattr(owner, name)
    setattr(owner, name, functools.wraps(real)(lambda *args, **kwargs: wrapper(real, *args, **kwargs)))


def install():
    os.environ["TORCH_COMPILE_DISABLE"] = "1"
    for module, stubs in ((torch.cuda, CUDA), (torch.accelerator, ACCELERATOR)):
        vars(module).update(stubs)
    torch.Generator = Generator
    Tensor.record_stream = constant(None)
    torch.backends.cudnn.is_acceptable = constant(False)
    importlib.import_module("torch.cuda.nccl").version = constant((2, 27, 0))
    # Saved activations are described from inside a call, where marks do not show, so their device is left out.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda tensor: {
        "shape": tensor.shape,
        "dtype": tensor.dtype,
    }
    torch.serialization.register_package(0, tag_storage, restore_storage)
    wrap(torch._C, "_group_tensors_by_device_and_dtype", group_by_device)
    wrap(torch.autograd, "_engine_run_backward", run_backward)
    for module in (dist, c10d):
        wrap(module, "init_process_group", init_process_group)
        wrap(module, "new_group", new_group)
        module.is_nccl_available = constant(True)
    dist.get_backend = lambda group=None: backend_of(group)
    c10d._get_object_coll_device = lambda group=None: "cpu" if "gloo" in backend_of(group) else "cuda"
    wrap(threading.Thread, "_bootstrap_inner", run_thread)
    wrap(os, "_exit", exit_at_once)
    atexit.register(write_waits)
    os.register_at_fork(after_in_child=after_fork)
    PretendMode().__enter__()
