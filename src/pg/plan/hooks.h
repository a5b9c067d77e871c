#ifndef ANN_HOOKS_H
#define ANN_HOOKS_H

void ann_hooks_install(void);

#endif
