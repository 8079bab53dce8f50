// Moved.
export * from './http2';
