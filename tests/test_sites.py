import pytest

from probestack.sites import ArrayName, ProbeName, Site, describe_layer_and_head


@pytest.mark.parametrize(
    ("name", "site", "description"),
    [
        ("linear/attention/last/12/0", Site("attention", "last", 12, 0), "layer 12, head 0"),
        ("mass-mean/mlp/token_4/0", Site("mlp", "token_4", 0), "layer 0"),
        ("clap/residual/max", Site("residual", "max"), "all layers"),
    ],
)
def test_a_probes_stored_name_round_trips(name, site, description):
    probe = ProbeName.parse(name)
    assert (probe.site, str(probe), describe_layer_and_head(site.layer, site.head)) == (
        site,
        name,
        description,
    )


@pytest.mark.parametrize("name", ["PE", "fused", "semantic-entropy"])
def test_other_inputs_are_not_probes(name):
    assert ProbeName.parse(name) is None


@pytest.mark.parametrize(
    ("position", "tokens_seen", "stored"),
    [
        ("last", None, ("last",)),
        ("tokens", None, ("tokens",)),
        ("token_16", 16, ("tokens",)),
        ("contrast", None, ("contrast_yes", "contrast_no")),
    ],
)
def test_what_a_position_is_read_from(position, tokens_seen, stored):
    array = ArrayName("mlp", position)
    assert (array.tokens_seen, array.stored_positions) == (tokens_seen, stored)
