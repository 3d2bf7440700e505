"""`tunefarm serve`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli import placement
from tunefarm.cli.options import FlagsOf, JsonOption, Keywords, emit_json, say
from tunefarm.cli.placement import Placement
from tunefarm.farm.address import LOOPBACK, format_address
from tunefarm.session.session import Session
from tunefarm.support.options import Flag


def serve(
    workloads: Annotated[list[str], typer.Argument(help="Workload files, or built-ins such as matmul.")],
    host: placement.HostOption = LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Port; 0 takes any free one.")] = 9180,
    log: Annotated[
        Path | None, typer.Option(help="Resumed if it exists. Default: the first WORKLOAD.jsonl, here.")
    ] = None,
    tls: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Serve HTTPS with its cert.pem and key.pem.")
    ] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Plain HTTP, beyond loopback too.")] = False,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="A larger request gets 413.")] = 1 << 20,
    max_queue: Annotated[int, typer.Option(min=1, help="Candidates under way; one more gets 429.")] = 64,
    *,
    keywords: Annotated[Keywords, FlagsOf(Session, without=("log",))],
    where: Annotated[Keywords, FlagsOf(Placement)],
    tracker: placement.TrackerOption = None,
    key: placement.KeyOption = None,
    farm_tls: Annotated[Path | None, Flag("This member's certificates for the farm.", "FOLDER")] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure candidates over HTTP. It runs the code that it is sent, so guard its token."""
    from tunefarm.service import server
    from tunefarm.service.routes import Limits
    from tunefarm.session.pipeline import Pipeline

    token = server.take_token()
    log, tls = log or Path(f"{Path(workloads[0]).stem}.jsonl"), tls and tls.expanduser()
    with ExitStack() as stack:
        listener = stack.enter_context(server.listen(host, port, tls, insecure))
        runner = stack.enter_context(
            Placement(tracker=tracker, key=key, tls=farm_tls, **where).open_runner(keywords)
        )
        loading = {name: keywords.pop(name, None) for name in ("sizes", "target", "threads")}
        pipeline = stack.enter_context(Pipeline("serve", log, None, runner, **keywords))
        tasks = [pipeline.load(each, **loading) for each in workloads]
        sessions, port = server.open_sessions(pipeline, tasks), listener.getsockname()[1]
        url = f"{'https' if tls else 'http'}://{format_address(host, port)}"

        def announce() -> None:
            if as_json:
                where = {"host": host, "port": port, "url": url}
                emit_json({**where, "token": token, "workloads": list(sessions), "log": str(log)})
            else:
                say(f"Serving {', '.join(sessions)} at {url}\nToken: {token}\nLog: {log}")

        server.run(listener, sessions, token, Limits(max_body_bytes, max_queue), tls, announce)
