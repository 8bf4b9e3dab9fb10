"""Whatever release 1 accepted, as `saved/interface.json` records it, is still accepted."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from tests.release_1 import interface

RELEASED = json.loads((Path(__file__).parent / "saved/interface.json").read_text())


def test_every_flag_keeps_its_place_default_and_choices():
    flags = interface.flags()
    for name, released in RELEASED["flags"].items():
        assert set(released["choices"]) <= set(flags[name]["choices"]), name
        # A flag that was required may become optional, as --data did beside --from.
        assert released["required"] or not flags[name]["required"], name
        free = {"choices": []} | (
            {"required": True, "default": None} if released["required"] else {}
        )
        assert flags[name] | free == released | free, name


def test_no_new_flag_is_required():
    new = {
        name: facts for name, facts in interface.flags().items() if name not in RELEASED["flags"]
    }
    released_commands = {name.split()[0] for name in RELEASED["flags"]}
    assert not [n for n in new if new[n]["required"] and n.split()[0] in released_commands]


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_signature_only_gains_optional_keywords(name):
    released, parameters = RELEASED["signatures"][name] or [], interface.signatures()[name] or []
    assert [parameter for parameter in parameters if parameter in released] == released
    added = [parameter for parameter in parameters if parameter not in released]
    assert all("=" in parameter and "keyword-only" in parameter for parameter in added)


def test_every_key_of_an_experiment_file_remains():
    assert set(RELEASED["experiment"]) <= set(interface.experiment_keys())


@pytest.mark.parametrize("module", interface.MODULES)
def test_dir_shows_the_public_names_and_no_helpers(module):
    package = import_module(module)
    assert set(dir(package)) - {"evaluate", "extract", "flows", "train"} == set(package.__all__)


def test_the_flow_that_deployments_name_stays_where_it_is():
    assert import_module("probestack.flows.deployed").experiment_flow.name == "probestack-run"
