project('meson-kernel', 'c', 'cpp', 'cuda')

pointer_size = meson.get_compiler('c').run('int main(void) { return sizeof(void *); }').returncode()

import('python').find_installation(pure: false).extension_module(
  'meson_kernel',
  'module.cu',
  cuda_args: ['-arch=sm_75', '-DPOINTER_SIZE=@0@'.format(pointer_size)],
  dependencies: dependency('cuda', modules: ['cudart']),
  install: true,
)
