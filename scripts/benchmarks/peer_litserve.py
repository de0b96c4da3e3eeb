"""A run behind LitServe, with batching on: `peer_litserve.py RUN PORT BATCH_TIMEOUT FAST_QUEUE`.

It has the same encoder and model as `trainer serve`, called once for each batch, so that only the serving differs.
"""

import base64
import sys

import litserve


class Run(litserve.LitAPI):
    def setup(self, device):
        import torch

        import trainer
        from trainer.inference.channels_last import convert_weights

        torch.set_num_threads(1)
        self.trained = trainer.load(sys.argv[1])
        convert_weights(self.trained.objective, self.trained.config)  # channels-last, as in `trainer serve`

    def decode_request(self, request):
        return base64.b64decode(request["image"]) if "image" in request else request

    def batch(self, samples):
        import pyarrow as pa

        return self.trained.encode(pa.Table.from_pylist(samples) if isinstance(samples[0], dict) else samples)

    def predict(self, inputs):
        from trainer.inference.json_rows import as_rows

        return as_rows(self.trained.columns(inputs))

    def encode_response(self, row):
        return [row]


if __name__ == "__main__":
    api = Run(max_batch_size=32, batch_timeout=float(sys.argv[3]))
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=sys.argv[4] == "1")
    server.run(host="127.0.0.1", port=int(sys.argv[2]), log_level="error", generate_client_file=False)
