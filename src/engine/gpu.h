/* Opening the GPU device, which lives in a library of its own so that ann runs without a driver. */
#ifndef ANN_GPU_H
#define ANN_GPU_H

#include "device/device.h"

/* Returns NULL and ANN_NO_DEVICE without the library or a usable GPU. */
const AnnDevice *ann_gpu_open(const char *library_path, AnnError *error);

#endif
