// Moved.
export * from './matchers';
