// glslangValidator -V addresses.comp -o addresses.spv
#version 450
#extension GL_EXT_buffer_reference : require
layout(local_size_x = 1) in;
layout(buffer_reference) buffer Cell { uint value; };
layout(binding = 0) buffer Target { Cell cell; uint value; };

void main() { value = cell.value; }
