import shutil

import pytest

from tests.docs.inputs import write_files
from tests.support.project import Project


@pytest.fixture(scope="session")
def add_inputs(tmp_path_factory):
    """A function that puts the reader's own files into a folder."""
    made = tmp_path_factory.mktemp("inputs")
    write_files(made)
    return lambda folder: shutil.copytree(made, folder, symlinks=True, dirs_exist_ok=True)


@pytest.fixture
def clone(tmp_path, add_inputs):
    """What a study needs of a clone, with the reader's own files."""
    project = Project.create(tmp_path / "clone")
    add_inputs(project.root)
    return project
