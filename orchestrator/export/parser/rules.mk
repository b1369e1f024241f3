DEEPSTREAM ?= /opt/nvidia/deepstream/deepstream
CUDA ?= /usr/local/cuda
CXXFLAGS ?= -O2 -Wall

# nvinfer opens only this library, so the engine's plugins are linked to it and load with it.
# A plugin is then looked up by its soname, so one that was renamed gets a link of that name.
$(LIBRARY): parser.cpp $(wildcard *.h) Makefile $(PLUGINS)
	$(CXX) -std=c++14 -shared -fPIC $(CPPFLAGS) $(CXXFLAGS) \
	    -isystem "$(DEEPSTREAM)/sources/includes" -isystem "$(CUDA)/include" -o $@ parser.cpp \
	    -L. -Wl,--no-as-needed $(addprefix -l:,$(PLUGINS)) -Wl,-rpath,'$$ORIGIN'
	@for plugin in $(PLUGINS); do \
	    soname=$$(objdump -p $$plugin | sed -n 's|^ *SONAME *\([^/]*\)$$|\1|p'); \
	    [ -e "./$$soname" ] || ln -sf $$plugin "./$$soname"; \
	done
