"""rpm and dpkg behind the same few verbs, for the tests that `tests/packages/run` starts."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

DIST = Path("/src/dist")
NAME = "slurm-gpu-hooks"
PARTS = ("", "spank", "analysis")


def run(*argv, check=True, **options):
    done = subprocess.run([*map(str, argv)], capture_output=True, text=True, **options)
    assert not (check and done.returncode), f"{argv}\n{done.stdout}{done.stderr}"
    return done


def _name(part):
    return f"{NAME}-{part}" if part else NAME


class Rpm:
    installer = "dnf"
    database = "/var/lib/rpm"

    def package(self, part="", folder=DIST):
        (path,) = folder.glob(f"{_name(part)}-[0-9]*[!c].rpm")
        return path

    def rebuild(self, top):
        """From the source RPM, with no network. Returns the folder of the packages."""
        defines = (f"--define=_topdir {top}", "--define=build_release 99")
        rpmbuild = ("rpmbuild", "--rebuild", "--nodeps", *defines)
        run("unshare", "--net", *rpmbuild, *DIST.glob("*.src.rpm"))
        return top / "RPMS" / os.uname().machine

    def provide_slurm(self, version):
        """Tell rpm what Debian has installed, so that it can check the packages' requirements."""
        Path("/etc/rpm").mkdir(exist_ok=True)
        Path("/etc/rpm/macros").write_text(f"%_dbpath {self.database}\n")
        wanted = run("rpm", "-qp", "--requires", *map(self.package, PARTS)).stdout
        libraries = run("ldconfig", "-p").stdout
        provided = {f"slurm = {version}", "coreutils", "rtld(GNU_HASH)"}
        for name in wanted.split():
            if Path("/", name).is_file() or (".so" in name and name.partition("(")[0] in libraries):
                provided.add(name)
        with tempfile.TemporaryDirectory() as top:
            spec = Path(top, "system.spec")
            spec.write_text(
                "Name: system\nVersion: 1\nRelease: 1\nSummary: none\nLicense: none\n"
                + "".join(f"Provides: {name}\n" for name in provided)
                + "%description\n%files\n"
            )
            run("rpmbuild", "-bb", f"--define=_topdir {top}", spec)
            run("rpm", "--erase", "--nodeps", "system", check=False)
            run("rpm", "--install", *Path(top).glob("RPMS/*/*.rpm"))

    def install(self, *paths, check=True):
        """Also over a later release, or the same."""
        return run("rpm", "--upgrade", "--oldpackage", "--replacepkgs", *paths, check=check)

    def erase(self, check=True):
        return run("rpm", "--erase", *self._installed(), check=check)

    purge = erase

    def kept(self, config):
        """Where an edited config is after an erase."""
        return Path(f"{config}.rpmsave")

    def edited(self):
        return [
            line.split()[-1] for line in run("rpm", "-V", NAME, check=False).stdout.splitlines()
        ]

    def files(self):
        return run("rpm", "--query", "--list", *self._installed()).stdout.splitlines()

    def bundled(self):
        return run("rpm", "--query", "--provides", *self._installed()).stdout

    def shipped(self, path):
        return run("sh", "-c", f"rpm2archive - <{self.package()} | tar -xzO .{path}").stdout

    def _installed(self):
        return run("rpm", "-qa", f"{NAME}*").stdout.split()


class Deb:
    installer = "apt"
    database = "/var/lib/dpkg"

    def package(self, part="", folder=DIST):
        (path,) = folder.glob(f"{_name(part)}_*.deb")
        return path

    def rebuild(self, top):
        """From the wheels that the first build fetched, with no network."""
        build = (sys.executable, "-B", "/src/packaging/deb/build.py", "--release=99", "--out", top)
        run("unshare", "--net", "env", "PYTHONPATH=/src/packaging", *build)
        return top

    def provide_slurm(self, version):
        """An empty package with the name of SchedMD's, beside Debian's real ones."""
        with tempfile.TemporaryDirectory() as top:
            (control := Path(top, "tree/DEBIAN/control")).parent.mkdir(parents=True)
            control.write_text(
                f"Package: slurm-smd\nVersion: {version}-1\nArchitecture: all\n"
                "Maintainer: none\nDescription: none\n"
            )
            run("dpkg-deb", "--build", f"{top}/tree", f"{top}/slurm-smd.deb")
            run("dpkg", "--install", f"{top}/slurm-smd.deb")

    def install(self, *paths, check=True):
        """With no answer to give, so that a question about a config file fails it."""
        return run("dpkg", "--install", *paths, check=check, stdin=subprocess.DEVNULL)

    def erase(self, check=True):
        return run("dpkg", "--remove", *map(_name, PARTS), check=check)

    def purge(self, check=True):
        return run("dpkg", "--purge", *map(_name, PARTS), check=check)

    def kept(self, config):
        return config

    def edited(self):
        return [line.split()[-1] for line in run("dpkg", "--verify", NAME).stdout.splitlines()]

    def files(self):
        return run("dpkg", "--listfiles", *map(_name, PARTS), check=False).stdout.split()

    def bundled(self):
        return "".join(
            path.read_text() for path in Path("/usr/share/doc").glob(f"{NAME}*/copyright")
        )

    def shipped(self, path):
        return run("sh", "-c", f"dpkg-deb --fsys-tarfile {self.package()} | tar -xO .{path}").stdout


# Only tests/packages/run sets it, since these tests would wreck any other machine.
family = {"rpm": Rpm, "deb": Deb}[os.environ["GPUHOOKS_TEST_FAMILY"]]()
