import pytest

pytest.importorskip("hypothesis")  # an offline GPU host may lack it
