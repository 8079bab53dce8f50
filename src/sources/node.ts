// Moved.
export * from '../rpc/server-config';
