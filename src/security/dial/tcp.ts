// Moved.
export * from '../tcp';
