// The filters that istiod adds for one Service's protocol or resolution. Every Service on that port
// number meets them, so each must fail no more than the requests that need it.
import { filterFailure } from '../../routing/stream';
import { envoy } from '../../wire/generated/mongo-proxy';
import type { FilterType } from '../filter';
import { inert } from './inert';

/** As Istio sets it, it only keeps statistics of Envoy's own. */
export const mongoProxy: FilterType<undefined> = {
  ...inert('envoy.extensions.filters.network.mongo_proxy.v3.MongoProxy', ['network']),
  parse: (bytes, check) =>
    void check.decode(envoy.extensions.filters.network.mongo_proxy.v3.MongoProxy, bytes),
};

/** It acts only for a cluster of its own kind, which we lack and which fails by itself. */
export const dynamicForwardProxy = inert(
  'envoy.extensions.filters.http.dynamic_forward_proxy.v3.FilterConfig',
  ['outbound'],
);

export const grpcWeb: FilterType<undefined> = {
  type: 'envoy.extensions.filters.http.grpc_web.v3.GrpcWeb',
  sides: ['outbound', 'inbound'],
  httpOnly: true,
  parse: (_, check) =>
    void check.noteFailure(`${check.pathTo('')} is gRPC-Web`, 'gRPC-Web requests'),
  create: () => ({
    onRequest: ({ request }) =>
      request.header('content-type')?.startsWith('application/grpc-web')
        ? filterFailure('The Listener turns gRPC-Web into gRPC, which is not supported')
        : undefined,
  }),
};
