"""Options for sharing a run outside its `output_dir`: with experiment trackers and on the Hugging Face Hub."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from trunkline.config.idle import Condition, Conditions, if_config, if_on
from trunkline.config.options import OneOrMore, Options, PathText, option


def _reports_to(tracker: str | None) -> Conditions:
    """Makes the condition that the run reports to `tracker`, or to any tracker if that is None."""

    def is_named(config: "PublishingOptions") -> bool:
        names = set(config.report_to or ()) - {"none"}
        return bool(names & {tracker, "all"} if tracker else names)

    reason = f"report_to does not name {tracker or 'a tracker'}"
    return (Condition(lambda config, run, name: run.has_tracker_callback or is_named(config), reason),)


_TRACKIO = _reports_to("trackio")
_UPLOADS = if_config(
    lambda c: c.push_to_hub, "push_to_hub is off, so nothing is uploaded unless you call trainer.push_to_hub()"
)
_UPLOADS_SAVES = if_on("push_to_hub") + if_config(
    lambda c: c.writes_checkpoints and c.hub_strategy != "end", "no checkpoint is uploaded"
)


@dataclass(kw_only=True)
class PublishingOptions(Options):
    """Experiment trackers and the Hugging Face Hub"""

    report_to: OneOrMore[str] | None = option(
        None,
        "Experiment trackers to send metrics to, such as tensorboard, wandb, mlflow or trackio. all means every "
        "installed tracker. By default no tracker is used.",
    )
    run_name: str | None = option(
        None, "Name under which the run appears in experiment trackers.", when=_reports_to(None)
    )
    logging_dir: PathText | None = option(
        None,
        "Folder for TensorBoard's logs. By default it is a folder under runs/ in output_dir.",
        when=_reports_to("tensorboard"),
    )
    project: str = option("huggingface", "Name of the Trackio project that the run is logged to.", when=_TRACKIO)
    trackio_space_id: str | None = option(
        None,
        "Hugging Face Space that Trackio logs to. By default Trackio keeps its logs on this machine.",
        when=_TRACKIO,
    )
    trackio_bucket_id: str | None = option(
        None, "Hugging Face bucket that stores the data of the Space named by trackio_space_id.", when=_TRACKIO
    )
    trackio_static_space_id: bool | str | None = option(
        None,
        "Name for a read-only copy of the Trackio Space, which is made when training ends. False makes no copy. It "
        "needs trackio_space_id.",
        when=_TRACKIO,
    )
    push_to_hub: bool = option(False, "Upload the model to the Hugging Face Hub when it is saved.")
    hub_model_id: str | None = option(
        None,
        "Hub repository to upload the model to, as name or owner/name. By default it has the name of the output_dir "
        "folder.",
        when=_UPLOADS,
    )
    hub_private_repo: bool | None = option(
        None,
        "Make the Hub repository private when it is created. By default the owner's own setting on the Hub decides.",
        when=_UPLOADS,
    )
    hub_revision: str | None = option(
        None,
        "Branch of the Hub repository to upload to. It is created if it does not exist. By default uploads go to the "
        "main branch.",
        when=_UPLOADS,
    )
    hub_strategy: Literal["end", "every_save", "checkpoint", "all_checkpoints"] = option(
        "every_save",
        "What is uploaded to the Hub each time that a checkpoint is saved: nothing until the final model (end), the "
        "model (every_save), the model and last-checkpoint/ (checkpoint), or the model and checkpoint-N/ "
        "(all_checkpoints).",
        when=if_on("push_to_hub")
        + if_config(lambda c: c.writes_checkpoints or c.hub_strategy == "end", "save_strategy is 'no'"),
    )
    hub_always_push: bool = option(
        False,
        "Queue a checkpoint's upload to the Hub even if the previous upload is still running. By default the new "
        "upload is skipped.",
        when=_UPLOADS_SAVES,
    )
    hub_token: str | None = option(
        None,
        "Hugging Face access token with write permission, for uploads. By default HF_TOKEN or the saved login is used.",
        when=_UPLOADS,
        repr=False,
    )

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.trackio_static_space_id is True:
            yield "trackio_static_space_id cannot be True. Give the name of a Space, or False."
        for name in ("trackio_bucket_id", "trackio_static_space_id"):
            if getattr(self, name) and not self.trackio_space_id:
                yield f"{name} needs a trackio_space_id. To publish local logs, use trackio sync."
