import pytest

from tms_wheelkit.cuda.coverage import newest_isa
from tms_wheelkit.cuda.versions import CudaVersion

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("driver", "isa"), [("12.6", (8, 5)), ("12.7", (8, 6)), ("12.8", (8, 7))])
def test_the_newest_ptx_of_a_driver_that_had_no_toolkit(driver, isa):
    """Driver 565 reports CUDA 12.7. The values are from the release history in NVIDIA's PTX manual."""
    assert newest_isa(CudaVersion.parse(driver)) == isa
