"""Define the record that starts a probe run: its blocks, its settings and its target."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any

from pydantic import BeforeValidator, model_serializer

from probestack.config.train import TargetType
from probestack.sites import ArrayName
from probestack.store.commits import Commit
from probestack.store.records import StoredFields


class ProbeBlock(StoredFields):
    """The probes of one kind at some layers of one array. A block is one task and one commit."""

    kind: str
    component: str
    position: str
    layers: tuple[int, ...]

    @property
    def array(self) -> ArrayName:
        return ArrayName(self.component, self.position)

    def at_layers(self, layers: Iterable[int]) -> "ProbeBlock":
        return self.model_copy(update={"layers": tuple(layers)})


class FusionBlock(StoredFields):
    """A fused detector, which is fitted to the scores that the run's probe blocks committed."""

    kind: str

    @model_serializer
    def _with_empty_site(self) -> dict[str, Any]:
        # The format gives every block the same keys, and a run's digest covers them.
        return {"kind": self.kind, "component": "", "position": "", "layers": []}


def _typed_block(block: Any) -> Any:
    """Parse a block of a stored spec, in which a block without layers is a fused detector."""
    if not isinstance(block, dict):
        return block
    return (ProbeBlock if block["layers"] else FusionBlock).model_validate(block)


Block = Annotated[ProbeBlock | FusionBlock, BeforeValidator(_typed_block)]


class Target(StoredFields):
    """What a run's probes predict, if that is not whether an answer is hallucinated."""

    name: str
    """The column, the SQL expression or the label set, as the user wrote it."""
    type: TargetType
    classes: tuple[str, ...] = ()
    """The classes that the training rows have. Of two, the second is the positive one."""

    def describe(self) -> str:
        """Name the target and its type, as in `the target 'topic' (4 classes)`."""
        form = {
            "binary": f"binary, {' against '.join(map(repr, reversed(self.classes)))}",
            "multiclass": f"multiclass, {len(self.classes)} classes",
            "number": "a number",
        }
        return f"the target '{self.name}' ({form[self.type]})"


class RunSpec(Commit):
    """The record that starts a run, and says what it will train."""

    digest: str
    """A hash of the settings, blocks, rows and labels. Equal digests mean the same work."""
    created: datetime
    labels: str
    """The label set that the run depends on. It is empty if a target's run reads none."""
    source_digest: str
    """A hash of the store's answers and their labels when the run began."""
    settings: dict[str, Any]
    blocks: tuple[Block, ...]
    other_stores: tuple[str, ...] = ()
    """The names of the stores that gave further training and validation rows."""
    companion_of: str | None = None
    """The name of the run that this one repeats on other splits, or on shuffled labels."""
    target: Target | None = None

    def describe_labels(self) -> str:
        """Say what the run predicts, and which label set it reads."""
        labels = f"the labels '{self.labels}'"
        if self.target is None:
            return labels
        return self.target.describe() + f" with {labels}" * bool(self.labels)

    @property
    def probe_blocks(self) -> dict[int, ProbeBlock]:
        """The blocks of probes, by their number in the run."""
        return {n: block for n, block in enumerate(self.blocks) if isinstance(block, ProbeBlock)}

    @property
    def fusion_blocks(self) -> dict[int, FusionBlock]:
        """The fused detectors, by their number in the run."""
        return {n: block for n, block in enumerate(self.blocks) if isinstance(block, FusionBlock)}
