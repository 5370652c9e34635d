/* An MPI all-to-all in which every byte is checked, with messages that go eagerly and ones that are fetched by RDMA.
 * With an argument, rank 1 kills itself in mid-job. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

static unsigned char pattern(int from, int to, int size, int offset)
{
	return from * 131 + to * 31 + size + offset * 7 + (offset >> 8);
}

int main(int argc, char **argv)
{
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int size = 1; size <= 1 << 16; size <<= 8) {
		unsigned char *sent = malloc(ranks * size), *received = calloc(ranks, size);

		for (int i = 0; i < ranks * size; i++)
			sent[i] = pattern(rank, i / size, size, i % size);
		if (argc > 1 && rank == 1 && size > 1)
			raise(SIGKILL);
		MPI_Alltoall(sent, size, MPI_BYTE, received, size, MPI_BYTE, MPI_COMM_WORLD);
		for (int i = 0; i < ranks * size; i++)
			if (received[i] != pattern(i / size, rank, size, i % size))
				MPI_Abort(MPI_COMM_WORLD, 1);
		free(sent);
		free(received);
	}
	MPI_Barrier(MPI_COMM_WORLD);
	if (!rank)
		printf("%d ranks have every byte\n", ranks);
	return MPI_Finalize();
}
