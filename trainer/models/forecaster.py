"""A linear forecaster, which reads all columns as one tensor."""

from torch import Tensor, nn

from trainer.schema import Schema


class Forecaster(nn.Module):
    """One linear map from a column's past to its future, shared by all columns, on windows normalised one by one."""

    def __init__(self, schema: Schema, quantiles: tuple[float, ...] | None = None, rescale: bool = True) -> None:
        super().__init__()
        past, future = schema.input, schema.target
        if future is None or past.dims[:1] != ("time",) or schema.call != "single":
            raise ValueError(f"it takes windows from data=series, but the input is {past}")
        self.rescale = rescale
        self.columns = [past.columns.index(name) for name in future.columns]
        self.horizon, self.has_quantiles = future.shape[0] or 0, bool(quantiles)
        self.linear = nn.Linear(past.shape[0] or 0, self.horizon * (1 + len(quantiles or ())))
        # It starts by forecasting each window's mean. Random weights would be noise that takes long to unlearn.
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, windows: Tensor) -> Tensor:
        past = windows.transpose(1, 2)[:, self.columns].contiguous()
        level = past.mean(2, keepdim=True)
        centred = past - level
        spread = (centred.square().mean(2, keepdim=True) + 1e-5).sqrt() if self.rescale else 1.0
        future = self.linear(centred / spread) * spread + level
        return (future.unflatten(2, (self.horizon, -1)) if self.has_quantiles else future).transpose(1, 2)
