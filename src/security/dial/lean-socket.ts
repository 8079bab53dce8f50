// Moved.
export * from '../lean-socket';
