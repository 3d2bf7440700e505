"""torch.compile with our backend, against eager PyTorch and Inductor with freezing, on one thread.

The quick form has one transformer block. --full has DistilBERT, ResNet-50 and distilgpt2, and needs
transformers. Calls are timed by CPU time.
"""

import os
import tempfile
import time

import torch

from bench_model_ranges import in_ms, lead, medians
from benchkit import Report, arguments

MODELS = {
    "distilbert": ("AutoModel", "distilbert/distilbert-base-uncased"),
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50"),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2"),
}


def model_of(name: str):
    if name == "block":
        return torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).eval(), torch.randn(
            1, 64, 256
        )
    import transformers

    kind, repository = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository).eval()
    model.config.use_cache = False
    return model, torch.randn(1, 3, 224, 224) if name == "resnet50" else torch.randint(1000, 30000, (1, 128))


def measure(report: Report, name: str, options: dict, seconds: float) -> None:
    model, x = model_of(name)

    def compiled(clock=time.process_time, **settings):
        function = torch.compile(lambda x: model(x)[0], **settings)
        began = clock()
        function(x)
        return function, clock() - began

    torch.compiler.reset()
    first = compiled(time.monotonic, backend="tunefarm", options=options)[1]
    torch.compiler.reset()
    tracing = compiled(backend="eager")[1]
    torch.compiler.reset()
    ours, again = compiled(backend="tunefarm", options=options)
    inductor = compiled(options={"freezing": True})[0]
    times = medians(
        {"ours": lambda: ours(x), "eager": lambda: model(x), "Inductor": lambda: inductor(x)}, seconds
    )
    report.figure(
        f"{name}: speed over the better peer's", lead(times), "x", at_least=1.15, detail=in_ms(times)
    )
    wanted = model(x)[0]
    report.figure(
        f"{name}: error in relative norm", float((ours(x) - wanted).norm() / wanted.norm()), at_most=1e-4
    )
    detail = f"{tracing:.1f} s of it is Dynamo's; {first:.0f} s with an empty cache"
    report.figure(f"{name}: the first call, from the cache", again, "s", detail=detail)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", choices=["block", *MODELS])
    parser.add_argument(
        "--time", type=float, help="seconds of search for each; default: the analytic choices"
    )
    given, report = parser.parse_args(), Report("torch-compile")
    torch.set_num_threads(1)
    for name in given.models or (MODELS if given.full else ["block"]):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            os.environ["TUNEFARM_CACHE_DIR"] = folder
            measure(report, name, {"time": given.time} if given.time else {}, 5 if given.full else 1)


if __name__ == "__main__":
    main()
