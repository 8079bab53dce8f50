// Moved.
export * from '../bootstrap/config';
