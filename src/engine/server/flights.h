/*
 * Queries that one thread has in flight as errands of the device. Each is answered as soon as its
 * own errands are done, whatever came before it. A flight holds its index's lock, as a search does.
 */
#ifndef ANN_FLIGHTS_H
#define ANN_FLIGHTS_H

#include "device/device.h"
#include "protocol/slots.h"

typedef struct AnnFlights AnnFlights;

/* NULL if out of memory. They last as long as the process. */
AnnFlights *ann_flights_open(AnnSlots *slots, AnnQueue *queue);
/* Takes over a running slot, which it will finish or pass on to the batches' lane. */
void ann_flights_add(AnnFlights *flights, AnnSlot *slot);
/* Does all that can be done without waiting. Returns when the oldest flight left began, or 0. */
int64_t ann_flights_advance(AnnFlights *flights);

#endif
