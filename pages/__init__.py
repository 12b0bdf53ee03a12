"""The dashboard's Streamlit pages."""
