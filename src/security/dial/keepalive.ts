// Moved.
export * from '../keepalive';
