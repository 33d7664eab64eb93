/* ---- The entries ------------------------------------------------------------------------------
 * Here a pointer cannot come inside a struct, nor point into a buffer. So each field is an argument
 * of its own, and an array is a buffer and an offset. */

#define ARRAY(Pointer, name) (Pointer)(name + name##_offset)

% for kernel in kernels:
% if kernel.shared:
typedef char ${kernel.name}_fits_in_local_memory[sizeof(${kernel.shared}) <= MAX_SHARED_BYTES ? 1 : -1];

% endif
__kernel __attribute__((reqd_work_group_size(THREADS, 1, 1)))
void ${kernel.name}_entry(\
% for field in kernel.fields:
${", " if loop.index else ""}\
% if field.is_array:
GLOBAL char *${field.name}, int64_t ${field.name}_offset\
% else:
${field.type} ${field.name}\
% endif
% endfor
)
{
% if kernel.shared:
    LOCAL ${kernel.shared} shared;
% endif
% for each in kernel.parameters:
    ${each.type} ${each.name} = ${each.initializer};
% endfor
    ${kernel.name}(${"&shared, " if kernel.shared else ""}${", ".join(each.name for each in kernel.parameters)});
}

% endfor
