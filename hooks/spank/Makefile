# Slurm loads only a plugin built against its own release, so rebuild after each major upgrade.
#   make [OUT=folder] [CPPFLAGS=-I/opt/slurm/include]

OUT ?= .
CFLAGS ?= -O2 -g
SOURCES = plugin.c grammar.c

# Always rebuilt: a packaged spank.h can be newer than the plugin and still have an older date.
.PHONY: all clean
all:
	mkdir -p "$(OUT)"
	$(CC) -std=gnu11 -Wall -Wextra -Werror -fPIC -shared $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) \
		-Wl,--version-script=exports.map -o "$(OUT)/gpuhooks.so" $(SOURCES)

clean:
	rm -f "$(OUT)/gpuhooks.so"
