// Moved.
export * from './steps';
