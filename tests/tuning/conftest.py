import os
import pwd
import signal
import subprocess
import uuid
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest

from launcher.cli.main import run
from launcher.tuning.address import address_of
from launcher.tuning.database import Database
from tests.clusters.servers import free_ports, scratch_with_variables, succeeds
from tests.helpers import wait_for
from tests.tuning.common import PASSWORD


@pytest.fixture
def tune(capsys, monkeypatch):
    """Runs `launcher tune` in this process, and gives what it printed."""

    def printed(*words, status=0):
        found = run(["tune", *map(str, words)])
        text = "".join(capsys.readouterr())
        assert found == status, text
        return text.strip()

    monkeypatch.setenv("PGPASSWORD", "")  # so that what a command sets is undone
    monkeypatch.delenv("PGPASSWORD")
    return printed


@pytest.fixture(scope="session")
def server():
    """The port of a real PostgreSQL on loopback."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if programs is None:
        pytest.skip("PostgreSQL is not installed; .ci/install-servers installs it")
    user = pwd.getpwnam("nobody").pw_uid if os.getuid() == 0 else None  # it will not run as root
    with scratch_with_variables() as (folder, _):
        folder.chmod(0o777)
        (folder / "password").write_text(PASSWORD)
        (port,), options = (
            free_ports(1),
            {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL},
        )
        login = "--username=tuner", "--pwfile=password", "--auth=scram-sha-256"
        subprocess.run([programs / "initdb", "--no-sync", *login, "data"], check=True, **options)
        flags = "-D", "data", "-F", "-h", "127.0.0.1", "-p", str(port), "-k", ""
        with subprocess.Popen([programs / "postgres", *flags], **options) as process:
            wait_for(lambda: succeeds(programs / "pg_isready", "-h", "127.0.0.1", "-p", str(port)))
            yield port
            process.send_signal(signal.SIGINT)


@pytest.fixture
def postgresql(server):
    """The URL of an empty database, with its password."""
    name, start = f"test_{uuid.uuid4().hex}", f"postgresql://tuner:{quote(PASSWORD, '')}@127.0.0.1"
    with psycopg.connect(f"{start}:{server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} ENCODING 'UTF8' TEMPLATE template0")
    return f"{start}:{server}/{name}"


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tune, monkeypatch):
    """Each in turn, as the default one."""
    given = request.getfixturevalue("postgresql") if request.param == "postgresql" else "own.db"
    monkeypatch.setenv("LAUNCHER_TUNING_DB", given)
    return Database(address_of(None), may_create=True)
