import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from nvres.wire import discovery
from nvres.wire.address import Address
from nvres.wire.errors import UsageError
from nvres.wire.keys import load_keys, parse_key


def test_racing_first_users_agree_on_one_private_secret(home):
    with ThreadPoolExecutor(16) as pool:
        assert len({keys.text for keys in pool.map(lambda _: load_keys(), range(16))}) == 1
    assert [(path.name, path.stat().st_mode & 0o777) for path in home.iterdir()] == [
        ("secret", 0o600)
    ]


def test_a_stored_secret_always_gives_the_same_keys():
    keys = parse_key("nvres1-secret-" + "ab" * 32, "a test")
    assert keys.view_only_text == (
        "nvres1-view-134e6e45ce350892df451cbac23730e83bbf2a429f0ab4a1dc01aac5d7c119a2"
        "5556fe7b6c07ec509a5e95c0cdb7c1785332da33b853c96746c73c61069b335e"
    )
    assert keys.control.public == b"OYM!OX%i0o2<j0[&&3#5/ikH15TFJOz$IE7>VxLw"
    viewer = parse_key(keys.view_only_text, "a test")
    assert (viewer.client, viewer.server_public) == (keys.viewer, keys.server.public)
    assert (viewer.control, viewer.server) == (None, None)


@pytest.mark.parametrize("text", ["junk", "nvres1-secret-ab", "nvres1-view-" + "ab" * 32, "-"])
def test_a_key_that_is_none_is_refused(text):
    with pytest.raises(UsageError, match="NVRES_KEY holds no nvres key"):
        parse_key(text, "NVRES_KEY")


def test_addresses():
    assert Address.parse("tcp://n07:1") == Address("n07", 1)
    assert str(Address.parse(" [::1]:7411 ")) == "[::1]:7411"
    for text in ("n07", "::1:5", "n07:99999", "http://n07:1", ":5", "a b:1"):
        with pytest.raises(UsageError, match="HOST:PORT"):
            Address.parse(text)


def test_only_a_living_collectors_file_is_offered(home):
    gone = subprocess.Popen(["true"])
    gone.wait()
    discovery.announce("old", Address("127.0.0.1", 1), gone.pid)
    discovery.announce("new", Address("127.0.0.1", 2), os.getpid())
    (home / "collectors" / "torn.json").write_text("{")
    assert [found.port for found in discovery.announced()] == [2]


def test_nothing_but_the_ranks_side_loads_torch():
    modules = "nvres, nvres.api, nvres_collector.server, nvres_tui.cli, nvres_tui.dashboard"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
