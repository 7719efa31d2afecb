# The instruction set and the thread count. Needs no other file.
cimport core

cdef extern from "fastoptim_threads.h":
    int fo_get_auto_threads()
    void fo_set_auto_threads(int limit)

cdef extern from *:
    const char *FASTOPTIM_VERSION

VERSION = FASTOPTIM_VERSION.decode()
MAX_THREADS = core.FO_MAX_THREADS
ISAS = tuple([core.fo_isa_name(i).decode() for i in range(core.fo_isa_count())])


def get_isa():
    return ISAS[core.fo_get_isa()]


def set_isa(name):
    core.fo_set_isa(ISAS.index(name))


def get_num_threads():
    return core.fastoptim_get_num_threads()


def set_num_threads(int threads):
    core.fastoptim_set_num_threads(threads)


def get_auto_threads():
    return fo_get_auto_threads()


def set_auto_threads(int limit):
    fo_set_auto_threads(limit)
