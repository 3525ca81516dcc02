"""`rocmbuild smoke`."""

from pathlib import Path

import click
from msgspec.structs import replace

from rocmbuild.checks import Check
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.errors import CheckError
from rocmbuild.models import recipes
from rocmbuild.serving.client import DEFAULT_URL, Client
from rocmbuild.serving.smoke import Smoke, data_url
from rocmbuild.ui.messages import say, show, show_checks

KEY_OVER_HTTP = "Send the API key to another machine even if --url is plain http."


@subcommand("smoke")
@click.option("--url", default=DEFAULT_URL, metavar="URL", show_default=True, help="The server.")
@click.option("--model", metavar="NAME", help="Default: the server's first model.")
@click.option("--image", type=Path, metavar="FILE", help="Send this image, not the built-in one.")
@click.option("--video", type=Path, metavar="FILE", help="Send this video, not the built-in one.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=900,
    metavar="SECONDS",
    help="How long to wait for each answer. Default: 900.",
)
@click.option(
    "--max-tokens", type=click.IntRange(1), metavar="N", help="Shorter answers, for a slow server."
)
@click.option("--key-over-http", is_flag=True, help=KEY_OVER_HTTP)
def command(
    call: Call,
    url: str,
    model: str | None,
    image: Path | None,
    video: Path | None,
    timeout: float,
    max_tokens: int | None,
    key_over_http: bool,
) -> None:
    """Test a running server: text, chat, image, video, thinking, streaming and a tool call.

    Features that the model lacks are skipped. A wrong answer fails if the server has a recipe's own
    weights. An API key is taken from VLLM_API_KEY.

    \b
    Examples:
      rocmbuild smoke
      rocmbuild smoke --url http://127.0.0.1:8001 --image photo.jpg
    """
    checks: list[Check] = []
    call.answer["checks"] = checks
    client = Client(url, timeout, key_over_http=key_over_http)
    smoke = Smoke(
        client,
        model,
        data_url(image, "image") if image else None,
        data_url(video, "video") if video else None,
        max_tokens=max_tokens,
        recipes=recipes.load(call.settings.recipe).values(),
    )
    say(f"Testing {client.url}. A server's first answer can take minutes.")
    try:
        run(smoke, checks)
    finally:
        call.answer["tokens_per_second"] = smoke.tokens_per_second


def run(smoke: Smoke, checks: list[Check]) -> None:
    """Show each check and add it to `checks` as it ends. Raise an error if any failed."""
    failed = []
    for check in smoke.checks():
        checks.append(check)
        failed += [check] * (check.status == "fail")
        # The error at the end has the fix for a failure.
        show_checks([check if check.status == "warn" else replace(check, fix="")], show, 10)
    if failed:
        raise CheckError(f"Failed: {', '.join(check.id for check in failed)}.", failed[0].fix)
