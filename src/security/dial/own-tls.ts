// Moved.
export * from '../dialer';
