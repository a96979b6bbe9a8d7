import pytest

from harness.dll import WindowsWheel


class Wheels:
    def __init__(self, folder):
        self.folder = folder

    def add(self, name, *details, **options):
        return WindowsWheel(self.folder / name, name, *details, **options)

    @property
    def roots(self):
        return sorted(self.folder.iterdir())


@pytest.fixture
def wheels(tmp_path):
    return Wheels(tmp_path / "wheels")
