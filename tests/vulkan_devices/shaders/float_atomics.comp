// glslangValidator -V float_atomics.comp -o float_atomics.spv
#version 450
#extension GL_EXT_shader_atomic_float : require
layout(local_size_x = 1) in;
layout(binding = 0) buffer Target { float total; };

void main() { atomicAdd(total, 1.0); }
