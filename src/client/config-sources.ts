// Moved.
export * from '../resources/bootstrap-features';
