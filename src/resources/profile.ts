/** Whose defaults apply where gRPC and Envoy read the same resource differently. */
export type Profile = 'grpc' | 'envoy';
