// Moved.
export * from './grpc-bootstrap';
