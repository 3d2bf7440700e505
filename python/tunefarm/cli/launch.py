"""The `tunefarm` script. It imports nothing until a Ctrl-C can be caught."""


def main() -> None:
    try:
        from tunefarm.cli import app, streams

        streams.protect()
        app.main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
