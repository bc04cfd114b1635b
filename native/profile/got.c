#define _GNU_SOURCE
#include "got.h"

#if defined(__linux__) && (defined(__x86_64__) || defined(__aarch64__))

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __x86_64__
enum { JUMP_SLOT = R_X86_64_JUMP_SLOT, GLOB_DAT = R_X86_64_GLOB_DAT };
#else
enum { JUMP_SLOT = R_AARCH64_JUMP_SLOT, GLOB_DAT = R_AARCH64_GLOB_DAT };
#endif

typedef struct dl_phdr_info Library;

typedef struct {
    Redirect *redirects;
    size_t count;
    bool restoring;
} Job;

static const Elf64_Phdr *segment_holding(const Library *library, uint32_t type, uintptr_t address) {
    for (size_t i = 0; i < library->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &library->dlpi_phdr[i];
        uintptr_t offset = address - (library->dlpi_addr + segment->p_vaddr);
        if (segment->p_type == type && offset < segment->p_memsz) return segment;
    }
    return NULL;
}

static uintptr_t dynamic_entry(const Library *library, Elf64_Sxword tag) {
    for (size_t i = 0; i < library->dlpi_phnum; i++) {
        if (library->dlpi_phdr[i].p_type != PT_DYNAMIC) continue;
        const Elf64_Dyn *entry = (void *)(library->dlpi_addr + library->dlpi_phdr[i].p_vaddr);
        for (; entry->d_tag != DT_NULL; entry++)
            if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
}

/* glibc makes these addresses absolute as it loads a library; musl and the vDSO do not. */
static const void *dynamic_table(const Library *library, Elf64_Sxword tag) {
    uintptr_t address = dynamic_entry(library, tag);
    if (address && !segment_holding(library, PT_LOAD, address)) address += library->dlpi_addr;
    return (const void *)address;
}

static bool write_slot(const Library *library, void **slot, void *value) {
    uintptr_t page_size = (uintptr_t)sysconf(_SC_PAGESIZE);
    uintptr_t page = (uintptr_t)slot & -page_size;
    /* The loader seals only the pages that end within the read-only segment. */
    bool is_sealed = segment_holding(library, PT_GNU_RELRO, page + page_size - 1);
    if (is_sealed && mprotect((void *)page, page_size, PROT_READ | PROT_WRITE)) return false;
    __atomic_store_n(slot, value, __ATOMIC_RELEASE);
    if (is_sealed) mprotect((void *)page, page_size, PROT_READ);
    return true;
}

static void visit_slot(const Library *library, void **slot, Redirect *redirect, bool restoring) {
    if (!redirect->stand_in) {
        redirect->callers++;
    } else if (restoring) {
        if (*slot == redirect->stand_in) write_slot(library, slot, redirect->real);
    } else if (redirect->real) {
        /* Until its first call, a slot leads back into its own library. One that leads to some
         * third place is bound to another runtime, and has to stay so. */
        bool is_ours = *slot == redirect->real || segment_holding(library, PT_LOAD, (uintptr_t)*slot);
        if (*slot == redirect->stand_in || (is_ours && write_slot(library, slot, redirect->stand_in)))
            redirect->callers++;
    }
}

static void visit_relocations(const Library *library, const Job *job, Elf64_Sxword table_tag,
                              Elf64_Sxword size_tag, size_t first) {
    const Elf64_Rela *relocations = dynamic_table(library, table_tag);
    const Elf64_Sym *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    if (!relocations || !symbols || !names) return;

    size_t count = dynamic_entry(library, size_tag) / sizeof *relocations;
    for (size_t i = first; i < count; i++) {
        uint64_t type = ELF64_R_TYPE(relocations[i].r_info);
        if (type != JUMP_SLOT && type != GLOB_DAT) continue;
        const char *name = names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name;
        void **slot = (void **)(library->dlpi_addr + relocations[i].r_offset);
        for (Redirect *redirect = job->redirects; redirect < job->redirects + job->count; redirect++)
            if (!strcmp(name, redirect->name)) visit_slot(library, slot, redirect, job->restoring);
    }
}

static int visit_library(Library *library, size_t size, void *job) {
    (void)size;
    visit_relocations(library, job, DT_JMPREL, DT_PLTRELSZ, 0);
    /* The relative ones come first, name no symbol, and are nearly all. */
    visit_relocations(library, job, DT_RELA, DT_RELASZ, dynamic_entry(library, DT_RELACOUNT));
    return 0;
}

/* Look where the loader would for torch. No runtime is named, as wheels rename theirs. */
static void *find_function(const char *name) {
    void *function = dlsym(RTLD_DEFAULT, name);
    void *torch = function ? NULL : dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    if (torch) {
        function = dlsym(torch, name);
        dlclose(torch);
    }
    return function;
}

void got_redirect(Redirect *redirects, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (!redirects[i].real) redirects[i].real = find_function(redirects[i].name);
        redirects[i].callers = 0;
    }
    dl_iterate_phdr(visit_library, &(Job){redirects, count, false});
}

void got_restore(Redirect *redirects, size_t count) {
    dl_iterate_phdr(visit_library, &(Job){redirects, count, true});
    for (size_t i = 0; i < count; i++) redirects[i].callers = 0;
}

static int read_generation(Library *library, size_t size, void *generation) {
    (void)size;
    *(unsigned long long *)generation = library->dlpi_adds;
    return 1;
}

unsigned long long got_generation(void) {
    unsigned long long generation = 0;
    dl_iterate_phdr(read_generation, &generation);
    return generation;
}

#else

void got_redirect(Redirect *redirects, size_t count) { (void)redirects, (void)count; }
void got_restore(Redirect *redirects, size_t count) { (void)redirects, (void)count; }
unsigned long long got_generation(void) { return 0; }

#endif
