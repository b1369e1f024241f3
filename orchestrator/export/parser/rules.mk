DEEPSTREAM ?= /opt/nvidia/deepstream/deepstream
CUDA ?= /usr/local/cuda
CXXFLAGS ?= -O2 -Wall

# nvinfer opens only this library, so the engine's plugins are linked to it and load with it.
$(LIBRARY): parser.cpp $(wildcard *.h) Makefile $(PLUGINS)
	$(CXX) -std=c++14 -shared -fPIC $(CPPFLAGS) $(CXXFLAGS) \
	    -isystem "$(DEEPSTREAM)/sources/includes" -isystem "$(CUDA)/include" -o $@ parser.cpp \
	    -L. -Wl,--no-as-needed $(addprefix -l:,$(PLUGINS)) -Wl,-rpath,'$$ORIGIN'
