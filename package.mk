# `make dist` and `make deb`. docs/install.md describes them.

# PGXS has taken the name VERSION.
ANN_VERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" ann.control)

# The archive holds the last commit, so that it cannot pick up a stray file.
dist:
	$(if $(wildcard .git),,$(error "make dist" needs a git checkout))
	@git diff --quiet HEAD || echo "Changes that are not committed are left out."
	@mkdir -p build
	git archive --prefix=ann-$(ANN_VERSION)/ -o build/ann-$(ANN_VERSION).tar.gz HEAD

DEB_NAME = postgresql-$(PG_MAJOR)-ann
DEB_VERSION = $(ANN_VERSION)-1
DEB_MAINTAINER ?= The ann authors
DEB_ARCH = $(shell dpkg --print-architecture)
DEB_WORK = $(OBJ_DIR)/deb
DEB_ROOT = $(DEB_WORK)/debian/$(DEB_NAME)
DEB_DOCS = $(DEB_ROOT)/usr/share/doc/$(DEB_NAME)
DEB_BINARIES = $(addprefix $(abspath $(DEB_ROOT))$(pkglibdir)/,$(notdir $(BINARIES)))

# The package depends on no CUDA library: the engine looks for the driver when it starts.
define DEB_CONTROL
Package: $(DEB_NAME)
Version: $(DEB_VERSION)
Architecture: $(DEB_ARCH)
Maintainer: $(DEB_MAINTAINER)
Section: database
Priority: optional
Installed-Size: $(firstword $(shell du -sk $(DEB_ROOT)))
Depends: postgresql-$(PG_MAJOR), postgresql-$(PG_MAJOR)-pgvector (>= 0.7), $(DEB_LIBRARIES)
Description: vector search on the GPU for PostgreSQL $(PG_MAJOR)
 Index methods for pgvector's types. $(if $(NVCC),They build and search on an NVIDIA GPU$(comma)
 or on the CPU where there is none.,This build has only the CPU device.)
endef
DEB_LIBRARIES = $(or $(shell cd $(DEB_WORK) && dpkg-shlibdeps -O $(DEB_BINARIES) 2>shlibdeps.log \
	| sed 's/^shlibs:Depends=//'),$(error dpkg-shlibdeps failed; see $(DEB_WORK)/shlibdeps.log))
comma = ,

deb-root:
	$(if $(filter /usr/lib/postgresql/%,$(pkglibdir)),,$(error "make deb" needs the pg_config of \
		Debian's postgresql-server-dev-$(PG_MAJOR), and dpkg-dev))
	rm -rf $(DEB_WORK)
	umask 022 && $(MAKE) install DESTDIR=$(abspath $(DEB_ROOT))
	strip --strip-unneeded $(DEB_BINARIES)
	install -D -m 644 LICENSE $(DEB_DOCS)/copyright
	install -D -m 644 -t $(DEB_DOCS) $(wildcard *.md)
	install -D -m 644 -t $(DEB_DOCS)/docs $(wildcard docs/*.*)
	install -d $(DEB_ROOT)/DEBIAN
	@# dpkg-shlibdeps insists on this file, though it needs nothing from it.
	touch $(DEB_WORK)/debian/control

deb: deb-root
	$(file >$(DEB_ROOT)/DEBIAN/control,$(DEB_CONTROL))
	dpkg-deb --root-owner-group --build $(DEB_ROOT) build/$(DEB_NAME)_$(DEB_VERSION)_$(DEB_ARCH).deb

.PHONY: dist deb deb-root
