// Moved.
export * from '../resources/target-name';
