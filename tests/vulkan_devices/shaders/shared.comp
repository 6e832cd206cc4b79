// glslangValidator -V shared.comp -o shared.spv
#version 450
// It has 4 + 40 * COUNT bytes of shared memory.
layout(local_size_x = 1) in;
layout(constant_id = 0) const uint COUNT = 2;
layout(binding = 0) buffer Target { uint target[]; };

struct Cell { uvec2 pairs[3]; mat2 turn; };
shared Cell cells[COUNT];
shared bool is_set;

void main() {
    cells[COUNT - 1].pairs[2].y = 7;
    is_set = true;
    barrier();
    target[0] = is_set ? cells[COUNT - 1].pairs[2].y : 0;
}
