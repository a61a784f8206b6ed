import pytest

from batchwire_server.kernels.library import instruction_set, library

FASTEST = instruction_set()


@pytest.fixture(params=sorted({FASTEST, "portable"}))
def each_instruction_set(request):
    assert library.bw_choose_instruction_set(request.param.encode())
    assert instruction_set() == request.param
    yield
    library.bw_choose_instruction_set(FASTEST.encode())
