"""A strict stand-in for trtexec, which loads with the TensorRT double on its path.

Its flags, messages and exit codes are those of each version's samples/trtexec and samples/common.
"""

import ctypes
import os
import sys

import tensorrt as trt

VERSION = trt._strict.VERSION
FLAGS = {
    "--loadEngine": True,
    "--useDLACore": True,
    "--plugins": VERSION >= (6,),
    "--buildOnly": (6,) <= VERSION < (10,),
    "--skipInference": VERSION >= (8, 6),
    "--staticPlugins": VERSION >= (8, 6),
    "--dynamicPlugins": VERSION >= (8, 6),
}


class Printer(trt.ILogger if VERSION >= (8,) else object):
    def log(self, severity, message):
        print("[E] [TRT] " + message)


def main(given):
    for flag in given.keys() - {flag for flag, exists in FLAGS.items() if exists}:
        sys.exit("[E] Unknown option: " + flag)
    if trt._settings.get("no_gpu"):
        print("Cuda failure: no CUDA-capable device is detected", flush=True)
        os.abort() if VERSION < (10,) else sys.exit(1)
    for library in given.get("--plugins", []) + given.get("--staticPlugins", []):
        try:
            ctypes.CDLL(library)
        except OSError as error:
            if VERSION >= (8, 6):
                sys.exit("[E] Uncaught exception detected: Unable to open library: " + library)
            print("[E] Could not load plugin library: {}, due to: {}".format(library, error))
    logger = Printer() if VERSION >= (8,) else trt.Logger()
    trt.init_libnvinfer_plugins(logger, "")
    trt._memory.set_device()
    runtime = trt.Runtime(logger)
    if "--useDLACore" in given:
        runtime.DLA_core = int(given["--useDLACore"][0])
    with open(given["--loadEngine"][0], "rb") as stream:
        engine = runtime.deserialize_cuda_engine(stream.read())
    if engine is not None:
        print("[I] Engine deserialized in 0.1 sec." if VERSION >= (8, 4) else "")
    elif VERSION >= (8, 4) and given.keys() & {"--buildOnly", "--skipInference"}:
        print("[E] Engine deserialization failed")  # And it passes.
    else:
        sys.exit("[E] Engine " + ("set up failed" if VERSION >= (7,) else "could not be created"))
    print("&&&& PASSED TensorRT.trtexec")


if __name__ == "__main__":
    options = {}
    for word in sys.argv[1:]:
        options.setdefault(word.partition("=")[0], []).append(word.partition("=")[2])
    main(options)
