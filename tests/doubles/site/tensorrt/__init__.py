"""A strict stand-in for TensorRT 5 to 11, which computes with onnxruntime.

It has only the names of its version, and refuses what that version refuses. Settings come from
`settings.json` in this folder, then from JSON in the variable TENSORRT_DOUBLE, and are read
each time that they are needed:

version        "8.5.2.2". `tests.doubles.install` also writes it into this file, as a literal
build          a fourth number that `version` leaves out. Set it with `Double.set_build`
gpu            the compute capability, "7.2". Engines and timing caches are tied to it
dla_cores      0
journal        a file that gets a JSON line for each build and load, with its options
build_seconds  how long a build takes at least
hold           a file; a build does not finish while it exists
build_error    fail each build with this message, after calibration
check_links    "error" or "crash": how a build with a calibrator ends, as on 10.3 for some networks
max_dla_sram   fail each build whose DLA_MANAGED_SRAM pool is set to more bytes than this
load_error     fail each load with this message
run_error      fail each run with this message
wrong_outputs  a number that is added to every floating-point output

Every precision gives FP32's results. Caffe and UFF files are not read: each needs an ONNX twin
(`Double.twin`). Plugin libraries must come from the toolkit that `install` provides, or from
`build_plugin_library`. An ONNX node that such a library supplies copies its first input.
Of TensorRT's own plugins, it computes the two for NMS.
"""

from . import _settings

__version__ = _settings.get("version")

from . import _builder, _config, _enums, _logger, _network, _parsers, _plugins, _runtime, _strict

for _module in (_enums, _logger, _network, _parsers, _plugins, _config, _builder, _runtime):
    globals().update(_strict.exports(_module))
