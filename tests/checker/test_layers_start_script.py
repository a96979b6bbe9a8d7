"""A target's `env` and `args` in each kind of bootstrap. The oracle is to run the script."""

import json
import subprocess
import sys

import pytest

from torchld.errors import InputError
from torchld.layers import start_script

SHOW = "import json, os, sys; print(json.dumps([*map(os.environ.get, 'AB'), *sys.argv[1:]]))"
SCRIPTS = {
    "python": f"#!/usr/bin/env python3\n{SHOW}\n",
    "future": "#!/usr/bin/env python3\n# A comment.\n\nfrom __future__ import division\n"
    f"from __future__ import print_function\n{SHOW}\n",
    "bash": f'#!/usr/bin/env bash\nset -eu\nexec "{sys.executable}" -c "{SHOW}" "$@"\n',
}
AWKWARD = 'it\'s "$HOME" `id` \\ é\n*'


@pytest.mark.parametrize("kind", SCRIPTS)
def test_defaults_reach_the_program_and_a_set_variable_wins(tmp_path, kind):
    script = start_script.with_defaults(
        SCRIPTS[kind].encode(), {"A": AWKWARD, "B": "default"}, [AWKWARD, ""]
    )
    (file := tmp_path / "serve").write_bytes(script)
    command = ["bash" if kind == "bash" else sys.executable, file, "x y"]
    printed = subprocess.check_output(command, env={"B": "", "PATH": "/usr/bin:/bin"})
    assert json.loads(printed) == [AWKWARD, "", AWKWARD, "", "x y"]


@pytest.mark.parametrize("program", [b"\x7fELF\0", b"#!/usr/bin/env python3\nPK\3\4\0"])
def test_other_executable_is_refused_only_if_it_has_defaults(program):
    assert start_script.with_defaults(program, {}, []) == program
    with pytest.raises(InputError, match="not a plain Python or shell script"):
        start_script.with_defaults(program, {}, ["--port"])


def test_name_that_a_shell_cannot_set_is_refused():
    with pytest.raises(InputError, match="cannot set 'a-b'"):
        start_script.with_defaults(SCRIPTS["bash"].encode(), {"a-b": ""}, [])


@pytest.mark.parametrize("line", [b"#!/usr/bin/env bash\n", b"#!/opt/python3 -S\n"])
def test_chosen_first_line_stays(line):
    assert start_script.with_interpreter(line, "/app/python/own/bin/python3") == line
