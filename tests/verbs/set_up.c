/*
 * Usage: set_up DEVICE qp|srq|region COUNT
 * Makes so many objects and leaves them, so that two runs differ only by what making one costs.
 */
#include "common.h"

int main(int argc, char **argv)
{
	CHECK(argc == 4);
	context = open_device(argv[1]);
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_cq *cq = ibv_create_cq(context, 127, NULL, NULL, 0);
	struct ibv_srq_init_attr srq = { .attr = { .max_wr = 16, .max_sge = 1 } };
	struct ibv_qp_init_attr qp = { .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = { 16, 16, 1, 1 } };
	int count = atoi(argv[3]);
	char *pages = calloc(count, 4096);

	CHECK(pd && cq && pages);
	while (count--) {
		if (!strcmp(argv[2], "qp")) {
			struct ibv_qp *made = ibv_create_qp(pd, &qp);

			/* The card first hears of it now. */
			CHECK(made);
			change(made, &(struct ibv_qp_attr){ .port_num = 1 }, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
		} else if (!strcmp(argv[2], "srq")) {
			CHECK(ibv_create_srq(pd, &srq));
		} else {
			CHECK(ibv_reg_mr(pd, pages + 4096 * count, 4096, IBV_ACCESS_LOCAL_WRITE));
		}
	}
	_exit(0);
}
