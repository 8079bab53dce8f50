// Moved.
export * from '../rpc/grpc-internals';
