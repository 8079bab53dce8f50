// Moved.
export * from './descriptors';
