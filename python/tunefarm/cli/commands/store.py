"""`tunefarm store`"""

from typing import Annotated

from tunefarm.cli.options import JsonOption, emit_json, say
from tunefarm.records.naming import label, target_text
from tunefarm.report.tables import counted, table
from tunefarm.support.errors import InputError, TunefarmError
from tunefarm.support.options import Flag, StoreFolder


def store(
    store: StoreFolder = None,
    clear: Annotated[bool, Flag("Delete every result in it. Logs are not touched.")] = False,
    limit_mib: Annotated[int | None, Flag("Set its size limit, for all who write to it.", least=1)] = None,
    as_json: JsonOption = False,
) -> None:
    """Show or clear the store of earlier results, which every search learns from."""
    from tunefarm.search.store import Store

    if (opened := Store.chosen(store)) is None:
        raise InputError("The store is switched off. Name its folder with --store, or unset TUNEFARM_STORE.")
    if limit_mib:
        opened.set_limit(limit_mib << 20)
    if clear:
        opened.shrink(0)
    contents = opened.contents()
    if clear and contents.size_bytes:
        raise TunefarmError(f"Some results are still in {contents.folder}. Check its owner and permissions.")
    rows = [
        [str(trials), label(info), str(info.device or target_text(info.target))]
        for info, trials in contents.workloads
    ]
    if as_json:
        emit_json(contents)
        return
    damaged = f", {counted(contents.unreadable, 'unreadable file')}" if contents.unreadable else ""
    say(
        f"{contents.folder}: {counted(len(rows), 'workload')}{damaged}, "
        f"{contents.size_bytes / 2**20:.1f} of {contents.limit_bytes / 2**20:.0f} MiB"
    )
    if rows:
        say(table(["trials", "workload", "device"], rows, numeric=1))
