/* Sentence embeddings from several threads, with nothing but the model's library.

   tunefarm tune minilm.onnx --size batch_size=1..16 --size sequence_length=1..256 --output minilm.so
   cc -O2 -I. configs/models/embed.c ./minilm.so -lpthread -o embed
   echo 101 7592 2088 102 | ./embed 4

   Each line of input has a sentence's token numbers, and each line of output the mean of its hidden states. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "minilm.h"

enum { WIDTH = 384, MOST_THREADS = 64 };

struct Sentence { int64_t length, *tokens; float embedding[WIDTH]; };

static struct Sentence *sentences;
static size_t count;
static atomic_size_t next;

static void *resized(void *memory, size_t bytes) {
  if (!(memory = realloc(memory, bytes + 1))) perror("embed"), exit(1);
  return memory;
}

static void embed(struct Sentence *sentence) {
  int64_t length = sentence->length;
  int64_t *mask = resized(NULL, length * sizeof *mask), *types = resized(NULL, length * sizeof *types);
  float *states = resized(NULL, length * WIDTH * sizeof *states);
  for (int64_t token = 0; token < length; token++) mask[token] = 1, types[token] = 0;

  int code = minilm_run(1, length, sentence->tokens, mask, types, states);
  if (code) fprintf(stderr, "Line %td: %s\n", sentence - sentences + 1, minilm_error(code)), exit(1);

  for (int64_t at = 0; at < length * WIDTH; at++) sentence->embedding[at % WIDTH] += states[at] / length;
  free(mask), free(types), free(states);
}

static void *work(void *unused) {
  for (size_t index; (index = next++) < count;) embed(sentences + index);
  return unused;
}

static void read_sentences(void) {
  char *line = NULL, *end;
  for (size_t room = 0; getline(&line, &room, stdin) > 0; count++) {
    struct Sentence read = {0};
    for (char *word = line;; word = end) {
      int64_t token = strtoll(word, &end, 10);
      if (end == word) break;
      read.tokens = resized(read.tokens, (read.length + 1) * sizeof token);
      read.tokens[read.length++] = token;
    }
    sentences = resized(sentences, (count + 1) * sizeof read);
    sentences[count] = read;
  }
  free(line);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
  pthread_t threads[MOST_THREADS];
  int wanted = argc == 2 ? atoi(argv[1]) : 0;
  if (wanted < 1 || wanted > MOST_THREADS) return fprintf(stderr, "Give 1 to %d threads.\n", MOST_THREADS), 2;
  read_sentences();

  double began = now();
  for (int thread = 0; thread < wanted; thread++)
    if (pthread_create(threads + thread, NULL, work, NULL)) return fputs("Cannot start a thread.\n", stderr), 1;
  for (int thread = 0; thread < wanted; thread++) pthread_join(threads[thread], NULL);
  fprintf(stderr, "%.1f calls a second\n", count / (now() - began));

  for (size_t index = 0; index < count; index++)
    for (int at = 0; at < WIDTH; at++) printf("%.7g%c", sentences[index].embedding[at], at + 1 < WIDTH ? ' ' : '\n');
  return 0;
}
